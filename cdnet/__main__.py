from cdnet.cli.main import main

main()
