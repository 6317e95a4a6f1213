"""The Redis schema: key names, one Lua file per transition, one typed function per script."""
