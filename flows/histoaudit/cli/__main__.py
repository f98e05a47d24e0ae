from histoaudit.cli.main import main

main()
