package operator

import (
	"errors"
	"io"
	"net"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestEachServiceIsMeteredOnBothLanes(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	const connections, size = 6, 1000
	sink := s.good.Handle(t, 9000, func(conn *net.TCPConn) { _, _ = io.Copy(conn, conn) })
	services := map[string]*lab.Service{"empty": s.Service("empty")}
	for _, lane := range lanes {
		services[lane] = s.Service(lane, sink).WithLane(lane)
		services["half-"+lane] = s.Service("half-"+lane, s.server, s.bad.Endpoint(7001)).WithLane(lane)
		services["half-"+lane].Annotations["sluice/lb-algorithm"] = "round-robin"
	}
	for _, service := range services {
		s.Apply(t, service)
	}
	s.Node1.StartSluice(t, "--metrics-per-service")
	for i := range connections {
		family := lab.Families[i%2]
		s.client.AwaitOutcome(t, lab.TCP, services["empty"].ClusterIP(family), lab.Refused)
		for _, lane := range lanes {
			s.client.Ask(t, lab.TCP, services["half-"+lane].ClusterIP(family))
			conn, err := s.client.Dial(lab.TCP, services[lane].ClusterIP(family), lab.Patience)
			lab.Must(t, err)
			_, err = conn.Write(make([]byte, size))
			lab.Must(t, err)
			_, err = io.ReadFull(conn, make([]byte, size))
			lab.Must(t, errors.Join(err, conn.Close()))
		}
	}
	metrics := s.Node1.Metrics(t)
	expect := func(service, name string, least, most float64) {
		t.Helper()
		if got := metrics.Sum("sluice_service_"+name, "service="+service); got < least || got > most {
			t.Errorf("%s has %s = %v, want %v to %v", service, name, got, least, most)
		}
	}
	expect("empty", "refused_packets_total", connections, connections)
	expect("empty", "flows_total", 0, 0)
	for _, lane := range lanes {
		expect(lane, "flows_total", connections, connections)
		// On a busy machine, TCP may send a segment twice.
		expect(lane, "bytes_total", 2*connections*size, 3*connections*size)
		expect(lane, "handshake_duration_seconds_count", connections, connections)
		expect(lane, "handshake_duration_seconds_sum", 1e-6, lab.Patience.Seconds())
		expect("half-"+lane, "failed_dials_total", 2, 2*connections)
		expect("half-"+lane, "dial_retries_total", 2, 2*connections)
		expect("half-"+lane, "failures_total", 0, 0)
	}
}

func TestTopFindsTheWorstEndpoint(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	well, ill := s.Service("well", s.server).WithLane("direct"), s.Service("ill", s.bad.Endpoint(7001))
	s.Apply(t, well, ill, s.Service("idle", s.server))
	s.Node1.StartSluice(t)
	var load sync.WaitGroup
	t.Cleanup(load.Wait)
	load.Go(func() {
		for ; t.Context().Err() == nil; time.Sleep(20 * time.Millisecond) {
			_, _ = s.client.Probe(lab.TCP, well.ClusterIP(lab.IPv6), lab.Brief)
			_, _ = s.client.Probe(lab.TCP, ill.ClusterIP(lab.IPv4), lab.Brief)
		}
	})
	want := regexp.MustCompile(`(?m)^default/ill +[1-9][\d.]+ +[1-9][\d.]+ +[\d.]+ +- +\S+ \(default/bad on node2\): \d+ failures, refused\n` +
		`default/well +[1-9][\d.]+ +0.0 +0.0 +< [\d.]+ ms +\S+ \(default/good on node1\): [\d.]+ ms\n\z`)
	lab.Eventually(t, "a table with both Services", func() error {
		if result := s.Node1.CLI(t, "top", "--count=1", "--interval=1s"); !want.MatchString(result.Stdout) {
			return errors.New(result.String())
		}
		return nil
	})
}
