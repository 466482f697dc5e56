"""One function over very many parameters, in bounded memory."""
