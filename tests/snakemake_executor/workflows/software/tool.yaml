channels: [nodefaults]
dependencies: []
