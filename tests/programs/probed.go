// A function whose calls make goroutines' stacks grow and move.
package main

import (
	"fmt"
	"sync"
)

//go:noinline
func descend(depth int, name string) int {
	var room [512]byte
	room[depth] = name[0]
	if depth == 0 {
		return 0
	}
	return descend(depth-1, name) + int(room[depth]-name[0]) + 1
}

func main() {
	var group sync.WaitGroup
	for i := 0; i < 8; i++ {
		group.Add(1)
		go func() {
			defer group.Done()
			descend(99, "gopher")
		}()
	}
	group.Wait()
	fmt.Println("done")
}
