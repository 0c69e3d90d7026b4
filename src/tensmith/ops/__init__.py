"""Operators: primitives with their rules, and composite operators as functions over them."""
