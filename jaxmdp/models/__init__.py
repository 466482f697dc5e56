"""Models and policies: how they are given, stored and checked."""
