from avdialog.cli.main import main

main()
