// Command churn creates made-up Services in a cluster and keeps changing their
// endpoints, or prints them as a manifest. With `sluice hollow` it loads an API server.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/signal"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice-proxy/sluice/tools/internal/synthetic"
)

var (
	set        synthetic.Set
	kubeconfig = flag.String("kubeconfig", "", "the cluster; without one, the Services are printed")
	perSecond  = flag.Float64("rate", 10, "endpoint changes a second")
	duration   = flag.Duration("duration", 0, "how long to keep changing endpoints")
	remove     = flag.Bool("delete", false, "delete the Services instead")
)

func main() {
	flag.StringVar(&set.Namespace, "namespace", "default", "an existing namespace")
	flag.IntVar(&set.Services, "services", 1000, "how many Services")
	flag.IntVar(&set.Endpoints, "endpoints", 2, "how many endpoints each has")
	flag.TextVar(&set.FirstIP, "first-ip", netip.Addr{},
		"the first cluster `IPv4` address; by default the cluster picks them")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "churn:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	switch {
	case set.Services < 1 || set.Endpoints < 1 || set.Endpoints > 100_000 || *perSecond <= 0:
		return errors.New("-services, -endpoints and -rate must be positive, and -endpoints at most 100,000")
	case set.FirstIP.Is6(), *kubeconfig == "" && !set.FirstIP.IsValid():
		return errors.New("-first-ip must be an IPv4 address, and a manifest needs one")
	case *kubeconfig == "":
		return set.Write(os.Stdout)
	}
	cluster, err := set.In(*kubeconfig, nil)
	if err != nil {
		return err
	}
	if *remove {
		return cluster.Delete(ctx)
	}
	if err := cluster.Create(ctx); err != nil {
		return err
	}
	fmt.Println(set.Services, "Services exist")
	limiter, changes := rate.NewLimiter(rate.Limit(*perSecond), 1), 0
	for end := time.Now().Add(*duration); time.Now().Before(end) && limiter.Wait(ctx) == nil; changes++ {
		if err := cluster.Change(ctx, rand.IntN(set.Services), changes+1); err != nil {
			return err
		}
	}
	fmt.Println(changes, "endpoints changed")
	return nil
}
