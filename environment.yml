# Everything that the build needs, from conda-forge, for a machine without root. See docs/building.md.
name: titanite
channels: [conda-forge, nodefaults]
dependencies:
  - make
  - pkg-config
  - gxx_linux-64=14
  - openmpi
  - onednn=*=omp*
  - cli11
  - tomlplusplus
  - nlohmann_json
  - fmt<11
  - pcre2
  - libutf8proc
  - libjpeg-turbo
  - libpng
  - libwebp
  - libexif
  - libtiff
  - giflib
  - libarchive
  - libparquet
  - zlib
  - doctest
  - ffmpeg
  - graphviz
  - git
  - libboost-devel
  - pip
  # NVIDIA's part.
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - libcublas-dev
  - cudnn>=9.18
  - nccl>=2.26
