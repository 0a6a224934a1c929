defaults:
  - dataset: tng
  - selection: paper  # this, the features and the target determine the required fields
  - features: top7
  - fetch: default
  - common
  - _self_

command: fetch
target: null
