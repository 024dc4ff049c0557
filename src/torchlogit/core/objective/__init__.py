"""The function that every solver minimises: a likelihood and a penalty, summed over rows."""
