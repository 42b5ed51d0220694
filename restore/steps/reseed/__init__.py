"""Random generators: OpenSSL's are reseeded in every replica, and the others are named."""
