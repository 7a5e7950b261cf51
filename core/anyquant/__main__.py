from anyquant_plugins.models.cli import main

main()
