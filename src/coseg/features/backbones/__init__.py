"""The pretrained networks, DINOv2 and SAM 2.1: their specs, ONNX graph builders and inference."""
