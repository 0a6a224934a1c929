# Properties of a galaxy survey that are not in its table. See docs/groups.md.
completeness: 1.0  # the fraction of galaxies with a redshift, or the name of a column of fractions
cosmology: Planck18  # any of astropy's built-in cosmologies, such as WMAP9
H0: null  # km/s/Mpc; overrides that cosmology's value
Om0: null
