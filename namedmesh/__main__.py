from namedmesh.cli.main import main

main()
