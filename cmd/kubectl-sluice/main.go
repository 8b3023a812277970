// Command kubectl-sluice is the kubectl plugin that runs sluice's tools on a whole cluster.
package main

import (
	"os"

	"github.com/sluice-proxy/sluice/pkg/kubectl"
)

func main() { os.Exit(kubectl.Main(os.Args)) }
