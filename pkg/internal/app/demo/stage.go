package demo

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/internal/netlab/echo"
)

//go:embed cluster.yaml
var manifest []byte

// The addresses of cluster.yaml.
var (
	webService    = netip.MustParseAddrPort("10.96.0.80:80")
	webLocal      = netip.MustParseAddrPort("127.0.0.1:30080")
	closedService = netip.MustParseAddrPort("10.96.0.81:80")
	sleepyService = netip.MustParseAddrPort("10.96.0.82:80")
	dnsService    = netip.MustParseAddrPort("10.96.0.10:53")
)

func podIP(last byte) netip.Addr { return netip.AddrFrom4([4]byte{10, 244, 0, last}) }

const (
	gateway, clientPod, firstWebPod, sleepyPod, dnsPod = 1, 2, 11, 20, 53

	// stepTimeout is long for the sake of slow machines, and does not delay a step that
	// works.
	stepTimeout = time.Minute
)

// stage is a node with a client, three web servers and a name server in pods.
type stage struct {
	dir          string
	node, client *netlab.Namespace
	web          []*echo.Server
	daemon       *netlab.Process
	undo         []func()
}

func (s *stage) close() {
	for _, undo := range slices.Backward(s.undo) {
		undo()
	}
}

func (s *stage) path(name string) string { return filepath.Join(s.dir, name) }

func (s *stage) build() (err error) {
	if s.dir, err = os.MkdirTemp("", "demo"); err != nil {
		return err
	}
	unmount, err := netlab.MountBPF(s.path("bpf"))
	if err != nil {
		return err
	}
	s.undo = append(s.undo, unmount)
	if s.node, err = s.namespace("node"); err != nil {
		return err
	}
	if err := errors.Join(s.node.Forward(), s.node.AddBridge("cni0", 0, netip.PrefixFrom(podIP(gateway), 24))); err != nil {
		return err
	}
	if s.client, err = s.addPod("client", clientPod); err != nil {
		return err
	}
	return errors.Join(s.addWebServers(), s.addNameServer(), os.WriteFile(s.path("cluster.yaml"), manifest, 0o600))
}

func (s *stage) namespace(name string) (*netlab.Namespace, error) {
	ns, err := netlab.New(name)
	if err == nil {
		s.undo = append(s.undo, ns.Close)
	}
	return ns, err
}

func (s *stage) addPod(name string, last byte) (*netlab.Namespace, error) {
	pod, err := s.namespace(name)
	if err != nil {
		return nil, err
	}
	inside := netlab.End{In: pod, Name: "eth0", Addresses: []netip.Prefix{netip.PrefixFrom(podIP(last), 24)}}
	if err := netlab.Connect(netlab.End{In: s.node, Name: name, Bridge: "cni0"}, inside, 0); err != nil {
		return nil, err
	}
	return pod, pod.SetRoutes(netlab.Route{To: netlab.Everywhere(podIP(last)), Via: podIP(gateway)})
}

func (s *stage) addWebServers() error {
	for i := range byte(3) {
		name := fmt.Sprintf("web-%d", i)
		pod, err := s.addPod(name, firstWebPod+i)
		if err != nil {
			return err
		}
		server, err := echo.Serve(pod, name, netip.AddrPortFrom(podIP(firstWebPod+i), 8080))
		if err != nil {
			return err
		}
		s.web, s.undo = append(s.web, server), append(s.undo, server.Close)
	}
	return nil
}

// addNameServer starts a DNS server that knows only the full name of the web Service, and the name by which the daemon
// confirms the cluster domain.
func (s *stage) addNameServer() error {
	pod, err := s.addPod("dns", dnsPod)
	if err != nil {
		return err
	}
	conn, err := pod.ListenUDP(netip.AddrPortFrom(podIP(dnsPod), 53))
	if err != nil {
		return err
	}
	s.undo = append(s.undo, func() { _ = conn.Close() })
	go func() {
		_ = dns.ActivateAndServe(nil, conn, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			reply := new(dns.Msg).SetRcode(query, dns.RcodeNameError)
			switch name := query.Question[0].Name; name {
			case "kubernetes.default.svc.cluster.local.":
				reply.Rcode = dns.RcodeSuccess
			case "web.default.svc.cluster.local.":
				header := dns.RR_Header{Name: name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 5}
				reply.Rcode, reply.Answer = dns.RcodeSuccess, []dns.RR{
					&dns.A{Hdr: header, A: net.IP(webService.Addr().AsSlice())},
				}
			}
			_ = w.WriteMsg(reply)
		}))
	}()
	return nil
}

func (s *stage) stateFlags() []string {
	return []string{"--state-dir=" + s.path("state"), "--bpffs=" + s.path("bpf")}
}

// startDaemon runs this same binary, as a node would.
func (s *stage) startDaemon(ctx context.Context) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	log, err := os.Create(s.path("daemon.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	command := exec.Command(self, append([]string{
		"run", "--manifests=" + s.path("cluster.yaml"), "--hostname-override=node", "--resolv-conf=",
		"--conntrack-max-per-core=0", "--oom-score-adj=0", "--v=4",
		// The demo shows the relay at work, however slow the machine.
		"--default-lane=relay", "--relay-max-delay=1m",
	}, s.stateFlags()...)...)
	command.Stdout, command.Stderr = log, log
	if s.daemon, err = s.node.Start(command); err != nil {
		return err
	}
	s.undo = append(s.undo, s.daemon.Kill)
	return await(ctx, "the daemon to be ready", func() (bool, error) {
		if s.daemon.Exited() {
			output, _ := os.ReadFile(log.Name())
			return false, fmt.Errorf("the daemon did not start:\n%s", output)
		}
		response, err := s.node.HTTPClient(stepTimeout).Get("http://127.0.0.1:10256/readyz")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK, nil
	})
}

func await(ctx context.Context, what string, check func() (bool, error)) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	for {
		if done, err := check(); done || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("wait for %s: %w", what, ctx.Err())
		case <-time.After(20 * time.Millisecond):
		}
	}
}
