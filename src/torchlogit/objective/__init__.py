"""The function that every solver minimises: a design, a likelihood and a penalty, over rows."""
