image: {repository: registry.example/hostler}
