from duo_scale.cli.main import main

if __name__ == "__main__":
    main()
