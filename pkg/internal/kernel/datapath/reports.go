package datapath

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// Event is a failure, or the end of a flow.
type Event struct {
	Time     time.Time
	Protocol model.Protocol
	// Endpoint is not valid if the flow had none.
	Client, Frontend, Endpoint netip.AddrPort
	// Service is "namespace/name:port", or empty once the Service is gone.
	Service string
	// Reason is set only for a failure, and Cause only if an endpoint caused that failure.
	Reason Reason
	Cause  contract.Cause
	// Ending is "closed", "client-reset", "endpoint-reset" or "expired", or empty for a failure.
	Ending string
	// The rest is zero for a packet that got no flow. Handshake is also zero if no one timed it.
	Carrier             Carrier
	Duration, Handshake time.Duration
	BytesOut, BytesIn   uint64
}

var (
	causes = map[bpf.CCause]contract.Cause{
		bpf.CCauseCAUSE_REFUSED: contract.CauseRefused, bpf.CCauseCAUSE_TIMED_OUT: contract.CauseTimedOut,
		bpf.CCauseCAUSE_UNREACHABLE: contract.CauseUnreachable, bpf.CCauseCAUSE_RESET: contract.CauseReset,
		bpf.CCauseCAUSE_BLOCKED: contract.CauseBlocked,
	}
	endings = map[bpf.CEnding]string{
		bpf.CEndingENDING_CLOSED: "closed", bpf.CEndingENDING_CLIENT_RESET: "client-reset",
		bpf.CEndingENDING_ENDPOINT_RESET: "endpoint-reset", bpf.CEndingENDING_EXPIRED: "expired",
	}
)

// bootTime is when the kernel's clock read zero.
func bootTime() time.Time { return time.Now().Round(0).Add(-time.Duration(kernelTime())) }

func (r *Reader) describeReport(report *bpf.CReport, boot time.Time) Event {
	e := Event{
		Time: boot.Add(time.Duration(report.Time)), Protocol: model.Protocol(report.Tuple.Protocol),
		Service: r.serviceName(report.PortId),
		Reason:  reasons[bpf.CReason(report.Reason)].name, Cause: causes[bpf.CCause(report.Cause)],
		Ending:   endings[bpf.CEnding(report.Ending)],
		Duration: time.Duration(report.Duration), Handshake: time.Duration(report.HandshakeUs) * time.Microsecond,
		BytesOut: report.Bytes[clientSide], BytesIn: report.Bytes[endpointSide],
	}
	e.Client, e.Frontend = tupleEnds(&report.Tuple)
	if report.Endpoint.Port != 0 {
		e.Endpoint = fromEndpoint(report.Endpoint)
	}
	if e.Ending != "" && int(report.Carrier) < len(carriers) {
		e.Carrier = carriers[report.Carrier]
	}
	return e
}

// Failures returns the latest refusals, drops and failed dials, oldest first.
func (r *Reader) Failures() ([]Event, error) {
	var reports []bpf.CReport
	err := each(r.maps, bpf.CMapFailures, func(_ uint32, report bpf.CReport) {
		if report.Reason != 0 {
			reports = append(reports, report)
		}
	})
	slices.SortFunc(reports, func(a, b bpf.CReport) int {
		return cmp.Or(cmp.Compare(a.Time, b.Time), cmp.Compare(a.Sequence, b.Sequence))
	})
	failures, boot := make([]Event, len(reports)), bootTime()
	for i := range reports {
		failures[i] = r.describeReport(&reports[i], boot)
	}
	return failures, err
}

func (k *kernel) ReportDial(id contract.FlowID, endpoint netip.AddrPort, cause contract.Cause) {
	message := aimedAt(endpoint)
	for number, name := range causes {
		if name == cause {
			message.Call.Cause = uint8(number)
		}
	}
	k.report(id, bpf.CReasonREASON_DIAL_FAILED, &message)
}

func (k *kernel) ReportGivingUp(id contract.FlowID) {
	k.report(id, bpf.CReasonREASON_RELAY_GAVE_UP, new(bpf.CMessage))
}

func (k *kernel) report(id contract.FlowID, reason bpf.CReason, message *bpf.CMessage) {
	message.Call.Decision.Reason = uint8(reason)
	_ = k.on(id, bpf.COperationOP_REPORT, message) // a flow that has gone has nothing left to report
}
