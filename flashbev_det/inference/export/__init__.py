"""A model is exported as an ONNX file or an AOTInductor package."""
