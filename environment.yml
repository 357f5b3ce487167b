name: explorer
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - numpy
  - safetensors
  - webencodings
  - cachetools
  - filelock
  - fonttools
  - platformdirs
  - psutil
  # Upstream MLIR, for the pass playground and the mlir-jit device. PyPI's package of
  # this name is an empty placeholder.
  - mlir-python-bindings=19
  - graphviz
  - pygraphviz
  - matplotlib-base
  # Lavapipe is a Vulkan driver that runs on the CPU, so Vulkan works with no GPU.
  - mesa-lavapipe
  - libvulkan-loader
  - jupyterlab
  - ipywidgets
  - anywidget
  # Tests
  - torchvision
  - transformers
  - scipy
  - pytest
  - pytest-xdist
  - hypothesis
  - markdown-it-py
  - notebook
  - ruff
  - mypy
  - types-cachetools
  - nodejs # checks the widget's JavaScript
  - pip
  - pip:
      - iree-base-compiler==3.14.*
      - iree-base-runtime==3.14.*
      - vl-convert-python>=1.9
      - python-pptx>=1
      - latex2mathml>=3.77
      - pylatexenc>=2.10
      - onnx
      - onnxruntime
      # Tests
      - onnxscript
      - jax
      - import-linter
      - playwright==1.64.* # later ones send commands that no released Firefox knows
      - expecttest
      - nbgrader
