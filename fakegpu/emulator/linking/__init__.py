"""From a module's syntax tree to one entry's decoded and analysed instructions."""
