"""Fits what comes after the weights, on rows that the network did not train on."""
