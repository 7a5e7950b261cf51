from anyquant.cli import main

main()
