// Package netlab builds private networks out of Linux network namespaces, for
// the demo, the tests and the benchmark.
//
// It runs no other program. A namespace has no name in the file system and is
// held only by a descriptor, so it vanishes with the process that made it,
// however that process ends. So do the programs started inside it.
package netlab
