from ft_cli.main import main

main()
