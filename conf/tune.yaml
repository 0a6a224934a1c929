defaults:
  - study
  - tuning@tune: default
  - common
  - _self_

command: tune
