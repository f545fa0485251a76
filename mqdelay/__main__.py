from mqdelay.cli import main

main()
