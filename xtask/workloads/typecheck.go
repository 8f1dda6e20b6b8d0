// Parses and type-checks a package of Go's library, again and again: one process with many distinct stacks.
package main

import (
	"go/importer"
	"go/token"
	"log"
)

func main() {
	for {
		if _, err := importer.ForCompiler(token.NewFileSet(), "source", nil).Import("go/types"); err != nil {
			log.Fatal(err)
		}
	}
}
