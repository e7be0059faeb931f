# For --software-deployment-method conda. The jobs take coseg itself from the running installation.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - annotated-types==0.9.0
      - huggingface-hub==2.9.0
      - jinja2==3.1.6
      - numba==0.68.1
      - numpy==2.4.6
      - onnx==1.24.0
      - onnxruntime==1.32.0
      - opencv-python-headless==5.1.0.95
      - pillow==13.0.0
      - pillow-heif==1.9.0
      - pyarrow==27.0.0
      - pycocotools==2.0.11
      - pydantic==2.14.4
      - pymaxflow==1.3.2
      - pyyaml==6.0.5
      - safetensors==0.8.0
      - scikit-image==0.26.0
      - scikit-learn==1.9.1
      - scipy==1.17.1
      - tqdm==4.70.2
      - typing-extensions==4.16.0
