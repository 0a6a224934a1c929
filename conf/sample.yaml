defaults:
  - study
  - common
  - _self_

command: sample
