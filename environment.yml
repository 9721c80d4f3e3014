# conda env create -f environment.yml && conda activate compiler-lab && jupyter lab notebooks/tour.ipynb
name: compiler-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - cxx-compiler  # Builds the kernels for the CPU.
  - nodejs>=20.19  # Builds the JupyterLab extension.
  - pip
  - pip:
      - .[tour]
