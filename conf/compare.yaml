defaults:
  - study
  - common
  - _self_

command: compare
satellites: [1, 3, 6]  # the proxies "central plus N satellites"
