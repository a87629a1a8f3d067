from outlast.cli.main import main

main()
