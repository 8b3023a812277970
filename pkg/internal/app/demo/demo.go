// Package demo is `sluice demo`. Every line that it prints reports real traffic
// through the real daemon, and it fails when the traffic does.
package demo

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

const requests = 60

// Run plays the demo in namespaces that vanish with the process.
func Run(ctx context.Context, out io.Writer, keep bool) error {
	if err := hostcheck.CheckPrivileges(); err != nil {
		return err
	}
	if err := netlab.Isolate(); err != nil {
		return err
	}
	s := new(stage)
	defer s.close()
	if err := s.play(ctx, out); err != nil || !keep {
		return err
	}
	if err := s.startDaemon(ctx); err != nil {
		return err
	}
	s.explainHowToExplore(out)
	<-ctx.Done()
	return nil
}

func (s *stage) play(ctx context.Context, out io.Writer) error {
	if err := s.build(); err != nil {
		return err
	}
	if err := s.startDaemon(ctx); err != nil {
		return err
	}
	fmt.Fprintf(out, "A node with a client pod, and Service web at %s with three pods.\n\n", webService)
	for _, scene := range []struct {
		title string
		play  func(context.Context) (string, error)
	}{
		{"balancing", s.balancing},
		{"client's IP", s.clientAddress},
		{"localhost NodePort", s.localhost},
		{"short DNS name", s.shortName},
		{"a firewall rule", s.firewallRule},
		{"an endpoint dies", s.deadEndpoint},
		{"all refuse", s.allRefuse},
		{"hold", s.hold},
		{"hand-off", s.handOff},
		{"direct lane", s.withoutDaemon},
	} {
		text, err := scene.play(ctx)
		if err != nil {
			return fmt.Errorf("%s: %w", scene.title, err)
		}
		fmt.Fprintf(out, "  %-19s %s\n", scene.title, text)
	}
	return ctx.Err()
}

func dial(ctx context.Context, from *netlab.Namespace, to netip.AddrPort) (*echo.Conn, error) {
	conn, err := from.DialContext(ctx, "tcp", to.String())
	return echo.NewConn(conn, stepTimeout), err
}

func ask(ctx context.Context, from *netlab.Namespace, to netip.AddrPort) (echo.Reply, error) {
	conn, err := dial(ctx, from, to)
	if err != nil {
		return echo.Reply{}, err
	}
	defer conn.Close()
	return conn.Ask()
}

func (s *stage) tally(ctx context.Context) (string, error) {
	counts := map[string]int{}
	for range requests {
		reply, err := ask(ctx, s.client, webService)
		if err != nil {
			return "", err
		}
		counts[reply.Server]++
	}
	var parts []string
	for _, server := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%s %d", server, counts[server]))
	}
	return strings.Join(parts, ", "), nil
}

func (s *stage) balancing(ctx context.Context) (string, error) {
	counts, err := s.tally(ctx)
	return fmt.Sprintf("%d requests: %s", requests, counts), err
}

func (s *stage) clientAddress(ctx context.Context) (string, error) {
	reply, err := ask(ctx, s.client, webService)
	if err == nil && reply.Source.Addr() != podIP(clientPod) {
		err = fmt.Errorf("the endpoint saw %s", reply.Source)
	}
	return fmt.Sprintf("%s sees %s, the client's own address", reply.Server, reply.Source.Addr()), err
}

func (s *stage) localhost(ctx context.Context) (string, error) {
	reply, err := ask(ctx, s.node, webLocal)
	return fmt.Sprintf("%s on the node is answered by %s", webLocal, reply.Server), err
}

func (s *stage) shortName(ctx context.Context) (string, error) {
	conn, err := s.client.DialContext(ctx, "udp", dnsService.String())
	if err != nil {
		return "", err
	}
	defer conn.Close()
	client := dns.Client{Timeout: stepTimeout}
	reply, _, err := client.ExchangeWithConnContext(ctx, new(dns.Msg).SetQuestion("web.", dns.TypeA), &dns.Conn{Conn: conn})
	if err != nil {
		return "", err
	}
	if len(reply.Answer) != 2 {
		return "", fmt.Errorf("the reply is %s with %d records", dns.RcodeToString[reply.Rcode], len(reply.Answer))
	}
	return fmt.Sprintf("\"web\", asked with no search list, is %s at %s", reply.Answer[1].Header().Name,
		dns.Field(reply.Answer[1], 1)), nil
}

func (s *stage) firewallRule(ctx context.Context) (string, error) {
	rule, err := addBlock(s.node, webService)
	if err != nil {
		return "", err
	}
	if err := s.expectBlocked(ctx, rule); err != nil {
		return "", err
	}
	if err := rule.remove(); err != nil {
		return "", err
	}
	reply, err := ask(ctx, s.client, webService)
	return fmt.Sprintf("a drop before DNAT leaves connect() unanswered; without the rule, %s answers", reply.Server), err
}

// expectBlocked connects until the rule has dropped a SYN for each endpoint. A timeout
// would not do, since it could not tell a drop from a slow machine.
func (s *stage) expectBlocked(ctx context.Context, rule *block) error {
	connecting, giveUp := context.WithCancel(ctx)
	defer giveUp()
	outcome := make(chan error, 1)
	go func() {
		conn, err := s.client.DialContext(connecting, "tcp", webService.String())
		if err == nil {
			_ = conn.Close()
		}
		outcome <- err
	}()
	err := await(ctx, "the rule to drop the SYNs", func() (bool, error) {
		dropped, err := rule.dropped()
		return dropped >= uint64(len(s.web)) || len(outcome) > 0, err
	})
	if err != nil {
		return err
	}
	giveUp()
	switch err := <-outcome; {
	case err == nil:
		return errors.New("connect() succeeded in spite of the rule")
	case !errors.Is(err, context.Canceled):
		return fmt.Errorf("connect() was answered: %w", err)
	}
	return nil
}

func (s *stage) deadEndpoint(ctx context.Context) (string, error) {
	s.web[0].Close()
	counts, err := s.tally(ctx)
	return fmt.Sprintf("web-0 is dead but still listed; all %d requests succeed: %s", requests, counts), err
}

func (s *stage) allRefuse(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	conn, err := s.client.DialContext(ctx, "tcp", closedService.String())
	if err == nil {
		_ = conn.Close()
		return "", errors.New("connect() succeeded, although no endpoint listens")
	}
	if !errors.Is(err, syscall.ECONNREFUSED) {
		return "", err
	}
	return fmt.Sprintf("no endpoint of %s listens, so connect() is refused", closedService), nil
}

// carrierOf asks `sluice flows` who carries the connection.
func (s *stage) carrierOf(conn *echo.Conn) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	var output bytes.Buffer
	command := exec.Command(self,
		append([]string{"flows", "-o=json", fmt.Sprint("--port=", conn.Source().Port())}, s.stateFlags()...)...)
	command.Stdout, command.Stderr = &output, &output
	var report report.Flows
	if err := s.node.Run(command); err != nil || json.Unmarshal(output.Bytes(), &report) != nil || len(report.Flows) == 0 {
		return "", fmt.Errorf("sluice flows does not list %s: %s", conn.Source(), &output)
	}
	return report.Flows[len(report.Flows)-1].Carrier, nil
}

func (s *stage) open(ctx context.Context, carrier string) (*echo.Conn, echo.Reply, error) {
	conn, err := dial(ctx, s.client, webService)
	if err != nil {
		return nil, echo.Reply{}, err
	}
	s.undo = append(s.undo, func() { _ = conn.Close() })
	reply, err := conn.Ask()
	if err != nil {
		return nil, reply, err
	}
	return conn, reply, await(ctx, "the carrier to be "+carrier, func() (bool, error) {
		current, err := s.carrierOf(conn)
		return current == carrier, err
	})
}

func (s *stage) handOff(ctx context.Context) (string, error) {
	const mebibytes = 8
	conn, _, err := s.open(ctx, "handoff")
	if err != nil {
		return "", err
	}
	s.daemon.Kill()
	return fmt.Sprintf("a connection moves to the kernel, the daemon is killed, and %d MiB still echo intact",
		mebibytes), conn.Stream(1, mebibytes<<20)
}

func (s *stage) withoutDaemon(ctx context.Context) (string, error) {
	_, reply, err := s.open(ctx, "direct")
	return "with the daemon still dead, a new connection is answered by " + reply.Server, err
}

func (s *stage) explainHowToExplore(out io.Writer) {
	self, _ := os.Executable()
	enter := fmt.Sprintf("nsenter --mount=/proc/%d/ns/mnt --net=", os.Getpid())
	fmt.Fprintf(out, "\nThe daemon is back, and stays until Ctrl-C. In another terminal:\n\n")
	fmt.Fprintf(out, "  %s%s %s flows %s\n", enter, s.node.Path(), self, s.stateFlags()[0])
	fmt.Fprintf(out, "  %s%s nc %s %d\n", enter, s.client.Path(), webService.Addr(), webService.Port())
	fmt.Fprintf(out, "  tail -f %s\n  $EDITOR %s\n", s.path("daemon.log"), s.path("cluster.yaml"))
}
