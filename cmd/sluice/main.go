// Command sluice serves Kubernetes Services on a Linux node, in place of kube-proxy.
package main

import (
	"os"

	"github.com/sluice-proxy/sluice/pkg/cli"
)

func main() { os.Exit(cli.Main(os.Args)) }
