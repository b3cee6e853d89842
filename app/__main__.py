from tokenbus.cli import main

main()
