"""`evalbook serve`: one store over HTTP, for evalbook's own clients, Phoenix's and browsers."""
