"""The one loop, how it is mapped over a batch, and the one derivative rule."""
