name: set2set
