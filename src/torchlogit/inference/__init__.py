"""What only an unpenalised fit needs: proof that it exists, and its standard errors."""
