from coteach3d.cli.main import main

main()
