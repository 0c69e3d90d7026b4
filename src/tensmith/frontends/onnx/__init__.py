"""The ONNX front end."""

from tensmith.frontends.onnx.importer import from_onnx

__all__ = ["from_onnx"]
