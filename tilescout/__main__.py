from tilescout.cli import main

main()
