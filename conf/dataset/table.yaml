# Your own catalogue, with one row per galaxy: groups, a survey or a box. See docs/tables.md.
kind: table
name: table  # the prefix of registered model names
path: null  # the galaxies: delimited text, or any file that astropy's Table.read reads
hosts: null  # a second file, with one row per group

columns:  # names, in any letter case
  group: group  # the group's ID; a survey needs none
  stellar_mass: stellar_mass
  magnitude: null  # instead of stellar_mass; the brightest ranks first
  halo_mass: null  # in either file; needed to train, not to predict
  mass_limit: null  # in either file; the completeness, in the unit of stellar_mass
  redshift: null  # in either file; by default the members' column cz, or else redshift, if present
  cz: null  # instead of redshift
  central: null  # a flag on the members; with no central given, the most massive is rank 1
  galaxy: null  # the member's ID
  parent: null  # instead of group: the `galaxy` ID of the central, and -1 on a central
  host: null  # hosts file: the group's ID, if its name is not that of `group`
  central_id: null  # hosts file: the `galaxy` ID of the central
  central_mass: null  # hosts file: the stellar mass or magnitude of a central that is not in `path`
  ra: null  # numbers or sexagesimal text; by default the columns ra and dec, if both are present
  dec: null
  radius: null  # a member's projected physical distance from its group's centre
  velocity: null  # a member's line-of-sight velocity within its group
  x: null  # comoving position in a periodic box
  y: null
  z: null
  vx: null  # peculiar velocity in the box
  vy: null
  vz: null
central_value: 1  # the value of columns.central that marks a central

units:  # any that astropy parses, or such as 1e10_msun_h. null: the file's, or else as noted
  stellar_mass: null  # log_msun
  halo_mass: null  # log_msun
  length: null  # kpc for radius; a box has no default
  velocity: null  # km/s, for cz too
  ra: null  # deg
  dec: null  # deg
file_units: true  # false ignores the units that the file states
h: null  # H0 / (100 km/s/Mpc), for units and magnitudes with an h; a box without it takes 0.6774

min: {}  # keep rows at or above a value, in any column of either file: +dataset.min.p_mem=0.5
max: {}  # keep rows at or below a value
min_log_mhalo: null  # drop groups below this log halo mass in Msun

mass_limit: null  # completeness of the whole table: log Msun, or a magnitude
redshift: null  # redshift of the whole table; a box without it is at 0
area_deg2: null  # of a survey; by default it is estimated from the positions
box_size: null  # the side of a periodic box, in the unit of x, y and z
omega_m: 0.3089  # of a box, whose cosmology is flat
blank_velocities: refuse  # in a box: refuse, drop, or draw them from the halo's dispersion
definitions:  # what the columns mean; never assumed
  halo_mass: unspecified  # 200m, 200c, 500c or vir
  stellar_mass: unspecified  # the aperture (total, 2rhalf), or the band of the magnitudes
  membership: unspecified  # r200m, r200c, r500c, rvir, fof, or such as cylinder_1000kpc_1000kms
  magnitudes: unspecified  # ab or vega; ab_h or vega_h for M - 5 log h

sentinels: [-9999, -999, -99.99, -99.9, -99, 99, 99.9, 99.99, 999, 9999]  # missing values
ungrouped: null  # IDs that mean "in no group", such as [0], besides a blank, -1, -99, -999, -9999
repeats: refuse  # galaxies that are listed twice: refuse, drop the copies, or keep them
part: null  # the name or number of the table, where the file holds several
format: null  # for Table.read, such as ascii.cds; detected by default
read_options: {}  # for Table.read: +dataset.read_options.readme=ReadMe
hosts_part: null  # part, format and read_options for the hosts file
hosts_format: null
hosts_read_options: {}
encoding: utf-8  # of text
decimal_comma: null  # true if 10,5 means 10.5; by default inferred from the first rows
