# micromamba create -f environment.yml     (or: conda env create -f environment.yml)
name: tpukit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pip
  - make
  - pip:
      # From PyPI, since conda-forge's JAX and TensorFlow trail the newest by several releases.
      - --editable .[lab,test]
