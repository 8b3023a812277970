package suite

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
)

const (
	finalizer     = "service.kubernetes.io/load-balancer-cleanup"
	healthzPort   = 10256
	checkInterval = 200 * time.Millisecond
)

// The specs dial from this network namespace. A client inside the nodes' own range would pass for a node.
var clientAddresses = map[corev1.IPFamily]string{
	corev1.IPv4Protocol: "198.51.100.10", corev1.IPv6Protocol: "2001:db8:b::10",
}

// loadBalancer gives each Service of that type an address, and routes it to nodes whose health check passes.
type loadBalancer struct {
	client kubernetes.Interface
	nodes  []corev1.Node
	http   http.Client
	// last is the address of each family that was handed out last.
	last  map[corev1.IPFamily]netip.Addr
	given map[types.UID][]netip.Addr
	// via holds the nodes that each address is routed to.
	via map[netip.Addr][]string
}

func startLoadBalancer(ctx context.Context, client kubernetes.Interface, nodes []corev1.Node) error {
	for address := range maps.Values(clientAddresses) {
		if err := ip("address", "replace", address, "dev", "lo"); err != nil {
			return err
		}
	}
	// These belong to this network namespace. They make a route with several next hops choose by the ports too.
	for _, family := range []string{"ipv4", "ipv6"} {
		if err := os.WriteFile("/proc/sys/net/"+family+"/fib_multipath_hash_policy", []byte("1"), 0); err != nil {
			return err
		}
	}
	b := &loadBalancer{
		client: client, nodes: nodes, given: map[types.UID][]netip.Addr{}, via: map[netip.Addr][]string{},
		http: http.Client{Timeout: time.Second, Transport: &http.Transport{DisableKeepAlives: true}},
		last: map[corev1.IPFamily]netip.Addr{
			corev1.IPv4Protocol: netip.MustParseAddr("100.65.0.0"),
			corev1.IPv6Protocol: netip.MustParseAddr("2001:db8:e::"),
		},
	}
	factory := informers.NewSharedInformerFactory(client, 0)
	services := factory.Core().V1().Services().Lister()
	factory.Start(ctx.Done())
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		all, _ := services.List(labels.Everything()) // A cache cannot fail.
		for _, service := range all {
			// The next round tries again, as it must after a conflict.
			if err := b.reconcile(ctx, service.DeepCopy()); err != nil {
				fmt.Fprintf(os.Stderr, "load balancer: %s/%s: %v\n", service.Namespace, service.Name, err)
			}
		}
	}, checkInterval)
	return nil
}

func ip(args ...string) error {
	if output, err := exec.Command("ip", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("ip %v: %w: %s", args, err, output)
	}
	return nil
}

// reconcile takes one step for the Service. Each write to the API comes back through the cache before the next.
func (b *loadBalancer) reconcile(ctx context.Context, service *corev1.Service) (err error) {
	api := b.client.CoreV1().Services(service.Namespace)
	wanted := service.Spec.Type == corev1.ServiceTypeLoadBalancer && service.Spec.LoadBalancerClass == nil &&
		service.DeletionTimestamp == nil
	isOurs := slices.Contains(service.Finalizers, finalizer)
	switch {
	case wanted && !isOurs:
		service.Finalizers = append(service.Finalizers, finalizer)
		_, err = api.Update(ctx, service, metav1.UpdateOptions{})
	case wanted && len(service.Status.LoadBalancer.Ingress) == 0:
		for _, addr := range b.addressesOf(service) {
			service.Status.LoadBalancer.Ingress = append(service.Status.LoadBalancer.Ingress,
				corev1.LoadBalancerIngress{IP: addr.String()})
		}
		_, err = api.UpdateStatus(ctx, service, metav1.UpdateOptions{})
	case wanted:
		for i, addr := range b.given[service.UID] {
			err = errors.Join(err, b.route(service, addr, service.Spec.IPFamilies[i]))
		}
	case isOurs:
		for _, addr := range b.given[service.UID] {
			delete(b.via, addr)
			err = errors.Join(err, ip("route", "flush", "exact", addr.String()))
		}
		delete(b.given, service.UID)
		service.Finalizers = slices.DeleteFunc(service.Finalizers, func(name string) bool { return name == finalizer })
		_, failure := api.Update(ctx, service, metav1.UpdateOptions{})
		err = errors.Join(err, failure)
	}
	return err
}

func (b *loadBalancer) addressesOf(service *corev1.Service) []netip.Addr {
	for _, family := range service.Spec.IPFamilies[len(b.given[service.UID]):] {
		b.last[family] = b.last[family].Next()
		b.given[service.UID] = append(b.given[service.UID], b.last[family])
	}
	return b.given[service.UID]
}

// route stays with one node for as long as that is healthy, since a move breaks connections and affinity.
// Under a Local policy without affinity, only the load balancer can spread the flows, so it uses every healthy node.
func (b *loadBalancer) route(service *corev1.Service, addr netip.Addr, family corev1.IPFamily) error {
	port := fmt.Sprint(cmp.Or(service.Spec.HealthCheckNodePort, healthzPort))
	spreads := service.Spec.HealthCheckNodePort != 0 && service.Spec.SessionAffinity != corev1.ServiceAffinityClientIP
	isHealthy := func(node string) bool { return b.isHealthy(net.JoinHostPort(node, port)) }
	if !spreads && len(b.via[addr]) == 1 && isHealthy(b.via[addr][0]) {
		return nil
	}
	var all []string
	for _, node := range b.nodes {
		for _, address := range node.Status.Addresses {
			if parsed, err := netip.ParseAddr(address.Address); err == nil && parsed.Is4() == addr.Is4() {
				all = append(all, address.Address)
			}
		}
	}
	via := slices.DeleteFunc(slices.Clone(all), func(node string) bool { return !isHealthy(node) })
	switch {
	case len(via) == 0 && b.via[addr] != nil:
		return nil
	case len(via) == 0:
		// With no healthy node, a cloud's load balancer too sends the traffic to some node.
		via = all[:1]
	case !spreads:
		via = via[:1]
	}
	if slices.Equal(via, b.via[addr]) {
		return nil
	}
	b.via[addr] = via
	command := []string{"route", "replace", addr.String(), "src", clientAddresses[family]}
	for _, node := range via {
		command = append(command, "nexthop", "via", node)
	}
	return ip(command...)
}

func (b *loadBalancer) isHealthy(address string) bool {
	response, err := b.http.Get("http://" + address + "/healthz")
	return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
}
