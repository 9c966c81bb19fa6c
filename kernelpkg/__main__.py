from kernelpkg.cli import main

main()
