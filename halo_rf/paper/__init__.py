"""The tables, figures and conclusions of Zhou & Han (2022), and the HTML report."""
