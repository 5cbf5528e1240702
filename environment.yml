# From this folder: conda env create -f environment.yml
name: onnx-export-kit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - anywidget>=0.9.21
  - ipywidgets>=7.7.1
  - jupyterlab>=4.2
  - matplotlib-base>=3.8
  - numpy>=1.26
  - pillow>=10
  - pytorch-cpu>=2.10
  - safetensors>=0.4
  - torchvision>=0.25
  - pip
  # pip adds the kit, with Netron and the ONNX packages, which conda-forge lacks or has late.
  - pip:
      - -e .
