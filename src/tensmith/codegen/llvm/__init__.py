"""Prints loop IR as LLVM text, and has LLVM turn the text into an object."""
